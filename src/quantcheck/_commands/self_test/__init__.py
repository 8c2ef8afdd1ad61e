"""demo --self-test: planted faults in tiny models, on this machine's engine and devices."""

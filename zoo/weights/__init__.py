"""The evidence for the `weights` check: false alarms, faults found, and the smallest that are."""

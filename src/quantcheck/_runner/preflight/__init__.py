"""What can be answered from the files, before an engine starts."""

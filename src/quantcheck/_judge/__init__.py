"""The judge: evidence in, report out. It links causes, applies the gate and gives the verdict."""

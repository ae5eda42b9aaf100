"""The FSDP shim, where each rank's weights lie, collectives, and patches to dependencies."""

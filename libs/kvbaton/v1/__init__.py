"""Generated from protos/kvbaton/v1 by `make protos`."""

"""Which keys a tile of queries visits. The kernels of `tiled` run any of these."""

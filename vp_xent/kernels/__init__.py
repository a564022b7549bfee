"""The kernels. `api` defines what a backend does, and `selection` picks one."""

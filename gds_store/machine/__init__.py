"""The probe of GPUs, drivers and mounts, which the routes and `doctor` share."""

"""Every OpenDAL service, as a service of ours."""

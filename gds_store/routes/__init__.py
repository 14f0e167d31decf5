"""The routes that join a service to the caller's memory, and the choice among them."""

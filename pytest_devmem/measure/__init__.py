"""What is measured now: the runtime, the backends, the current scope and its windows."""

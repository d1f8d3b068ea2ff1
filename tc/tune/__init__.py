"""The search over `Options`, and its records. A call imports only `records`."""

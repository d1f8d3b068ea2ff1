"""Questions about statements and kernels that several stages ask, each answered in one place and for any device."""

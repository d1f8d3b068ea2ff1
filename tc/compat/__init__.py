"""The two Python interfaces of 2018, over the public API. `tensor_comprehensions` gives them their old names."""

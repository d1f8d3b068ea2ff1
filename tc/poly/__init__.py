"""Integer sets and relations, through isl. No isl object leaves this package in a cache or a message."""

"""The passes in order: `front` checks and inlines, `back` makes a plan, and `plans` keeps plans on disk."""

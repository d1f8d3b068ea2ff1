"""One program for a class of sizes, found by comparing the programs for exact sizes. See docs/compiler/classes.md."""

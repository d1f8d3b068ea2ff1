"""Maps each kernel onto a device, and lowers it to loop nests."""

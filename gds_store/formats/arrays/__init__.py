"""One array in storage: where its items lie, what an index selects, and the reads for that."""

"""The names by which `TC_DISABLE` switches off what makes a gradient cheap. None changes a finite computation."""

CHECKPOINTS = "checkpoints"  # a long loop stores some of its states, and repeats the steps between them
FIRST_WRITES = "first_writes"  # a write over a constant need not clear the gradient there
GATHER = "gather_gradients"  # each element fetches its terms, which would otherwise be scattered
SHARED = "shared_gradients"  # what the reads of a stencil have in common is stored once
SINGLE_WRITES = "single_writes"  # a loop that meets each element of a gradient once writes it, and does not add
SHORT_TAPES = "short_tapes"  # a tape holds only the elements that are read and then overwritten
WHOLE_READS = "whole_reads"  # a tensor of which every element counts needs no test for those that do not

SHORTCUTS = (CHECKPOINTS, FIRST_WRITES, GATHER, SHARED, SINGLE_WRITES, SHORT_TAPES, WHOLE_READS)

"""Runs a program's table as the kernel would, on symbols, on every rank, under a random schedule.

It is the checker's judge, so it shares no code with it and reasons about nothing. A result is a hash of
all that went into it, and a run is wrong if it hangs, leaves its memory, writes something twice, or
ends with other logits, routes and KV than a good program's.

A worker is three threads: two warps and the producer. It sees another's KV only once a counter has brought
it word of that entry. Each rank has its own workers, mail, inbox and KV.
"""

"""A worker that is split over several processes. Rank 0 is the worker itself; the others only compute."""

"""Admits requests, runs their jobs on the workers, and moves a job when its worker fails."""

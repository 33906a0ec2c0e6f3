"""Made-up logs with the paper's five surfaces, for demos, tests and benchmarks."""

from longhist.jobs.simulation.job import Simulation, simulate

__all__ = ["Simulation", "simulate"]

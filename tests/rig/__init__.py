"""What the tests and the benchmarks share: throwaway homes, pinned programs, terminals and a scripted model."""

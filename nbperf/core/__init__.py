"""What the tools share: workloads, step detection, snapshots, trials, statistics and findings."""

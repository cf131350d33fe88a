"""Every private or version-dependent torch API that nbperf uses. Each has a test in tests/contract."""

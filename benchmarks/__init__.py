"""The benchmarks. Each runs beside its peers, and reports ratios."""

"""The harness against its peers, on the same work in the same run. docs/explanation/performance.md has the method."""

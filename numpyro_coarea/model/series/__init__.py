"""Long series: loops that are cut into pieces, and priors that go from step to step."""

"""Ways to look at a model: the HTML report, figures for publication, and an interactive window."""

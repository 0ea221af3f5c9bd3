"""Starting slaves on other machines: through Slurm, Grid Engine or SSH."""

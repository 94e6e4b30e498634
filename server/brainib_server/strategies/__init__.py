"""How the coordinator turns a job's summed replies into its next weights. One strategy a file."""

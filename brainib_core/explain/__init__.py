"""What a site computes to explain a model. Each result is a mean over subjects, or made to be summed over sites."""

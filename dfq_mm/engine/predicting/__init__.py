"""A checkpoint as a trained model, and the parts that predict in the hosts' own loops."""

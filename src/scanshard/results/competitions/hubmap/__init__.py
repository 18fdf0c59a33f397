"""HuBMAP's kidney competition, whose submission is one run-length encoded mask for each slide."""

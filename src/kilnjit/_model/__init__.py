"""What a build is made from (a Recipe) and what it produces (an Artifact), and the options that lead to them."""

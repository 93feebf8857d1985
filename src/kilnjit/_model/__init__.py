"""The data model: a build's input (Recipe), its output (Artifact), the user's options, and the stored formats."""

"""No compiles in production: records of what a run uses, building them ahead, bundles, and clusters."""

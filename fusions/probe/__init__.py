"""Find a provider's faults, by comparing generated one-operator models with the CPU."""

"""Minimise ½ Σ cᵢ(zᵢ − yᵢ)² + alpha/2·‖w‖², with a bias that is not penalised."""

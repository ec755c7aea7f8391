"""Support vector machines, solved until a duality gap proves them close to the optimum."""

"""The forward model: from maps of permittivity and conductivity to S, with its derivatives."""

"""Why a step was halted."""

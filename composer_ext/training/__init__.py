"""Drive Composer's Trainer: what every recipe does around its own steps, and the stages that train."""

"""From a folder, zip or CSV to the labelled photos that will be sent."""

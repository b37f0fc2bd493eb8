"""The type, the quantities and the severity of one defect."""

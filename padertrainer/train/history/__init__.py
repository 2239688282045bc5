"""Recording a run's updates, and finding one of them again."""

"""Sub-models made of many members, such as patients, that are melded one member at a time."""

# Serves the project that TENSORKILN_PROJECT names, or else the demo in ./demo.
load_from:
  - python_module:
      module_name: tensorkiln.workspace
      location_name: tensorkiln

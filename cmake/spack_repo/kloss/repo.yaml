repo:
  namespace: kloss
  api: v2.0

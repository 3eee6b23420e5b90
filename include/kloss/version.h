/* The version of these headers, for C and C++. The build reads it here. */
#ifndef KLOSS_VERSION_H
#define KLOSS_VERSION_H

#define KLOSS_VERSION_MAJOR 0
#define KLOSS_VERSION_MINOR 3
#define KLOSS_VERSION_PATCH 0

/* 10203 for 1.2.3. */
#define KLOSS_VERSION \
  (KLOSS_VERSION_MAJOR * 10000 + KLOSS_VERSION_MINOR * 100 + KLOSS_VERSION_PATCH)

#endif

#ifndef MOEQ_EXPORT_H
#define MOEQ_EXPORT_H

/* The library is built with hidden visibility; this marks what it exports. */
#define MOEQ_API __attribute__((visibility("default")))

#endif

// Of SYCL's enumerations. tests/sycl/queue.cpp checks them against its headers.
#ifndef HETLINK_SYCL_VALUES_H
#define HETLINK_SYCL_VALUES_H

enum {
    HL_SYCL_LEVEL_ZERO = 2,  // a backend
    HL_SYCL_ALL_DEVICES = 2, // an info::device_type
    HL_SYCL_COMPLETE = 0,    // an info::event_command_status
    HL_SYCL_IN_ORDER = 3,    // a bit at the start of a property_list
};

#endif

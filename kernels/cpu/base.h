// What every C kernel may use. It comes first, and includes no system header: those would cost more than most kernels.
#if __STDC_VERSION__ < 202311L
typedef _Bool bool;
#define true 1
#define false 0
#endif

#define TC_INFINITY __builtin_inff()
#define TC_NAN __builtin_nanf("")

// A launch's argument. Floats of every width arrive as doubles, and integers at 64 bits.
typedef union { void* pointer; long long integer; double real; } tc_argument;

// The work that a thread may do before it next asks whether the call was interrupted. Asking refills it.
typedef struct tc_meter { long long left; bool (*ask)(struct tc_meter*); } tc_meter;

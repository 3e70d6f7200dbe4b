// Runs an exported model on each of its arguments after the first.
//
//	graphrt export -m sentence-transformers/all-MiniLM-L6-v2 -o model
//	CGO_CFLAGS="-I$PWD/model" CGO_LDFLAGS="$PWD/model/libgraphrt_model.a" go build -o run examples/go/main.go
//	./run model "A cat sits on the mat." "A kitten is resting."
package main

/*
#cgo LDFLAGS: -pthread
#include <stdlib.h>
#include "graphrt_model.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"unsafe"
)

// A Model may be used by many goroutines at once.
type Model struct{ handle *C.graphrt_model }

// The last error belongs to a thread, so the goroutine must stay on its own until it is read.
func checked(call func() C.int) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if call() != C.GRAPHRT_OK {
		return errors.New(C.GoString(C.graphrt_model_last_error()))
	}
	return nil
}

func Load(folder string, threads int) (Model, error) {
	path := C.CString(folder)
	defer C.free(unsafe.Pointer(path))
	var handle *C.graphrt_model
	err := checked(func() C.int { return C.graphrt_model_load(path, C.int(threads), &handle) })
	return Model{handle}, err
}

func (model Model) Close() { C.graphrt_model_free(model.handle) }

// Run gives a vector for each text, or a classifier's scores.
func (model Model) Run(texts []string) ([][C.GRAPHRT_MODEL_WIDTH]float32, error) {
	if len(texts) == 0 {
		return nil, nil
	}
	// An array that C reads may hold no Go pointers, so the texts are copied.
	copies, sizes := make([]*C.char, len(texts)), make([]C.size_t, len(texts))
	for n, text := range texts {
		copies[n], sizes[n] = C.CString(text), C.size_t(len(text))
		defer C.free(unsafe.Pointer(copies[n]))
	}
	results := make([][C.GRAPHRT_MODEL_WIDTH]float32, len(texts))
	err := checked(func() C.int {
		first := (*C.float)(&results[0][0])
		return C.graphrt_model_run_batch(model.handle, &copies[0], &sizes[0], C.size_t(len(texts)), first)
	})
	return results, err
}

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: run FOLDER TEXT...")
	}
	model, err := Load(os.Args[1], runtime.GOMAXPROCS(0))
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	results, err := model.Run(os.Args[2:])
	if err != nil {
		log.Fatal(err)
	}
	for _, result := range results {
		fmt.Println(result)
	}
}
